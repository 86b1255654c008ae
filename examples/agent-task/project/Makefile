libprimes.so: primes.c
	tcc -shared -nostdlib -o $@ $<

test:
	test "$$(curl -sS localhost:8080/7)" = prime
	test "$$(curl -sS localhost:8080/9)" = composite

.PHONY: test
