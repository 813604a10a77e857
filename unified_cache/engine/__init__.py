"""SGLang's side, as far as its releases agree: its pools, requests and ranks, and hooks into it."""
