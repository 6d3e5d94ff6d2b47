# What the transformers and PEFT docs give: every setting at its default.
