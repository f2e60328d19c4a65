"""Replay: one ring of raw steps, sampled in windows."""
