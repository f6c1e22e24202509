"""The scheduler's state machine: events in, effects out, with no I/O and no clock."""
