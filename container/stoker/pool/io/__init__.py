"""Carrying out the policy's actions on real processes, and telling it what they did."""
