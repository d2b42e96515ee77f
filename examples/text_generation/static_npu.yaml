# An NPU that takes only fixed shapes. It has no runtime.provider, so the CPU stands in for it.
devices:
  - name: npu
    ops: "*"
    static_shapes_only: true
  - name: cpu
    ops: "*"
