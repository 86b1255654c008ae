forkd_test(pool_test LABEL unit SOURCES cpu_compatibility_test.cc LIBRARIES forkd_pool)
