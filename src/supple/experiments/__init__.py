"""Many replays at once, and what is known of a workload before any."""
