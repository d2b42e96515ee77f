# The answers were written by `partita probe`. Planning with this file loads no provider.
devices:
- name: npu
  answers:
    provider: qnn
    version: "2.9.0 (SDK 2.53.0)"
    options:
      soc_model: "57"
    model_sha256: "59ee641fd53dd57f86adc83b9d3e3a9384a428982f183919a5acb2a96f477f24"
    accepted:
    - Add-2f9793b64933952e
    - Cos-43b9591c377cbc20
    - MatMul-fd2228a82aa909de
    - Mul-10cb1acc5e621b5e
    - Tanh-4b49488f782c4f10
    refused:
      Det-06d8ba0ebb7a0651: Operators of type `Det` are not supported by QNN EP.Det node will not be assigned to QNN EP
    pieces:
    - subgraph-188f90a7f555676c
    - subgraph-b4766800a77fcbed
  runtime:
    provider: qnn
    options:
      soc_model: "57"
    strict: true
- name: cpu
  ops: "*"
