"""What benchmarks and tests share: processes, a throwaway database and the lists of workloads."""
