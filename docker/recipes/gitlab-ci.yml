# Copy into .gitlab-ci.yml. Set the variable PARTITA_IMAGE to where you pushed the image.
partition:
  image:
    name: $PARTITA_IMAGE
    entrypoint: [""]
  script:
    - >
      partita partition model.onnx --devices devices.yaml --out bundle
      --baseline baseline/plan.json --junit gates.xml --markdown gates.md
  artifacts:
    when: always
    paths: [bundle, gates.md]
    reports:
      junit: gates.xml
