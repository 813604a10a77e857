"""Tools that drive an SGLang server from outside."""
