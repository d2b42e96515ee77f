# The export of SmolLM2-135M has 622 MiB of weights, so an instance holds under half of them.
devices:
  - name: stage
    count: 3
    ops: "*"
    gflops: 100
    memory_gb_per_s: 20
    launch_ms: 0.05
    link: {gb_per_s: 8, latency_ms: 0.01}
    max_weight_bytes: 300MiB
    # Without this, a plan for latency also runs a layer's projections side by side, in many small subgraphs.
    max_subgraphs: 1
