"""The table of performance targets: what it asks, how it is measured, and how it is shown."""
