"""Ablation sweeps: planning, scheduling and reporting."""
