# The paper's method only
model:
  network:
    backdoor: true
    instrument: true
    estimator: none
    erasure: false
    probe: false
    intervention: false
    discover_strata: false
    confounder_source: fused
  loss:
    relevance: 0.1
    independence: 0.1
    exclusion: 0.05
    consistency: 0.5
    reconstruction: 0.1
