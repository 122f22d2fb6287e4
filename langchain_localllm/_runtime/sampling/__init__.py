"""From logits to a token: logits processors, grammar masks and beams."""
