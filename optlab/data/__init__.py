"""Finding, downloading, hashing and preparing the data of the reference workloads. No torch."""
