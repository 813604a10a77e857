"""What a launch line would start, from the model's config and SGLang's own code."""
