"""What is particular to SGLang 1.0."""
