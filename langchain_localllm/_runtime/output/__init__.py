"""From tokens to text: the detokenizer, stop strings and repetition."""
