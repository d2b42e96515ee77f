"""Runs a folder on onnxruntime-genai, in a process that loads nothing of Partita.

Standard input has a JSON object: the `folder`, each plug-in's library by its provider in `plug_ins`, the `sequences`,
and the file `out`. A sequence is a list of steps, and a step a list of tokens. `out` gets the logits after each step,
and what went wrong with the tokenizer, if anything did.
"""

import json
import sys

import numpy as np
import onnxruntime_genai as genai


def main() -> None:
    job = json.load(sys.stdin)
    for provider, library in job["plug_ins"].items():
        genai.register_execution_provider_library(provider, library)
    model, logits = genai.Model(job["folder"]), []
    for steps in job["sequences"]:
        generator = genai.Generator(model, genai.GeneratorParams(model))
        for tokens in steps:
            generator.append_tokens(tokens)
            logits.append(np.array(generator.get_logits()).ravel())
    try:
        genai.Tokenizer(model).encode("a")
        fault = ""
    except RuntimeError as error:
        fault = str(error)
    np.savez(job["out"], logits=logits, tokenizer_fault=fault)


if __name__ == "__main__":
    main()
