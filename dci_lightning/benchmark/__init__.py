"""Throughput and memory benchmarks against reference loops."""
