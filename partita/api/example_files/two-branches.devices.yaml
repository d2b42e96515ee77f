# In priority order. The last device is the fallback.
devices:
  - name: npu
    count: 2
    ops: [Conv, BatchNormalization, Relu]
    gflops: 500
    memory_gb_per_s: 50
    launch_ms: 0.02
    link: {gb_per_s: 16, latency_ms: 0.01}
  - name: cpu
    ops: "*"
    gflops: 50
    memory_gb_per_s: 10
