"""Replays a workload through the core. It owns the clock and the true run times."""
