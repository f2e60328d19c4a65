"""Add-ons, which wrap any method."""
