"""JSON Schemas of tools and answers: their limits, normal form and validation."""
