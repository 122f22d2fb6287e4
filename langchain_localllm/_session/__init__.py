"""A loaded model and who shares it. Turns a call into requests, and streams their deltas."""
