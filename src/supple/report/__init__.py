"""Tables and charts of schedules."""
