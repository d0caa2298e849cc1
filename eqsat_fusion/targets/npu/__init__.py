"""The simulated accelerator: its hardware, tilings, uOps, schedules and simulator."""
