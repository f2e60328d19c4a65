"""Off-policy evaluation: what a policy would score, judged from another policy's log."""
