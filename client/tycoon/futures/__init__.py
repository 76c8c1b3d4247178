"""`tycoon.Executor`. Nothing is imported here, since every worker starts by importing this package."""
