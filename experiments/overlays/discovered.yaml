# Adjust for strata that are discovered in the images. Check discovered_strata.png: they may be a finding.
model:
  network:
    discover_strata: true
