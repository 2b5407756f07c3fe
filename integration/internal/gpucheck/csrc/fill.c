// fill allocates memory on the first GPU in small pieces, until CUDA refuses or the number of MiB
// in its argument is reached. It prints how far it got, and the last call's status.
enum { PIECE_MIB = 64 };

int main(int argc, char **argv)
{
	int status = 0, allocated = 0, wanted = argc > 1 ? atoi(argv[1]) : 0;
	use_first_gpu();
	int (*allocate)(address *, size_t) = find("cuMemAlloc_v2");
	for (address piece; allocated < wanted && !(status = allocate(&piece, (size_t)PIECE_MIB << 20));)
		allocated += PIECE_MIB;
	printf("allocated %d MiB, CUDA status %d\n", allocated, status);
	return 0;
}
