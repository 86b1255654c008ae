int is_prime(long number) {
  for (long divisor = 2; divisor * divisor < number; ++divisor) {
    if (number % divisor == 0) return 0;
  }
  return number > 1;
}
