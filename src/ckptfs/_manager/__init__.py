"""Runs: their steps, schedules, retention and preemption."""
