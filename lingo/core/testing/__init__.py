"""What users test their own layers and models with."""
