"""What a type is, and what each library calls it. Imports no library until asked."""
