"""The actions of SGLang's `kv_hints` envelope that this cache implements."""
