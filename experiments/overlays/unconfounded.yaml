# With two simulated sites: the site says nothing about the answer.
data:
  init_args:
    site_agreement: 0.5
