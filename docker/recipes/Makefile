# `make model.zip` partitions model.onnx in the container. With Partita installed: `make PARTITA=partita model.zip`.
PARTITA ?= docker run --rm --user "$$(id -u):$$(id -g)" --volume "$(CURDIR):/work" partita
GATES ?=

# A failed gate leaves its bundle, which Make would then take for up to date.
.DELETE_ON_ERROR:

%.zip: %.onnx devices.yaml
	$(PARTITA) partition $< --devices devices.yaml --out $@ $(GATES)
	$(PARTITA) verify $@ --model $<
