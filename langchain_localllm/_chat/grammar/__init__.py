"""From a syntax and schemas to the reply's grammar, in llguidance's Lark."""
