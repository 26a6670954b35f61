"""The causal components: dictionaries, backdoor adjustment, instrument and bounds."""
