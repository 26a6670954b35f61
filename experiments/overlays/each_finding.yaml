# With HAM10000 or ChestX-ray14: also ask about each finding.
data:
  init_args:
    each_finding: true
