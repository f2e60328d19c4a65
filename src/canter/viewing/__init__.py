"""Watching episodes: in a window, in a video, or at the keyboard."""
