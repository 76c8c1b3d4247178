"""`tycoon top`: what it knows, how it learns that, what it draws, and the terminal that it draws on."""
