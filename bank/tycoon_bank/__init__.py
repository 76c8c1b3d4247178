"""The bank: accounts, income, transfers, vouchers and claims, in a tamper-evident journal in Redis."""
