// vectoradd adds two vectors on the first GPU and checks every sum.

enum { COUNT = 1 << 16, BLOCK = 256 };

// The driver compiles this PTX code for whichever GPU the host has.
static const char ptx[] =
	".version 6.0\n"
	".target sm_50\n"
	".address_size 64\n"
	".visible .entry add(.param .u64 a, .param .u64 b, .param .u64 sum)\n"
	"{\n"
	"	.reg .b32 %block, %width, %thread, %index, %x, %y;\n"
	"	.reg .b64 %offset, %at;\n"
	"	mov.u32 %block, %ctaid.x;\n"
	"	mov.u32 %width, %ntid.x;\n"
	"	mov.u32 %thread, %tid.x;\n"
	"	mad.lo.u32 %index, %block, %width, %thread;\n"
	"	mul.wide.u32 %offset, %index, 4;\n"
	"	ld.param.u64 %at, [a];\n"
	"	add.u64 %at, %at, %offset;\n"
	"	ld.u32 %x, [%at];\n"
	"	ld.param.u64 %at, [b];\n"
	"	add.u64 %at, %at, %offset;\n"
	"	ld.u32 %y, [%at];\n"
	"	add.u32 %x, %x, %y;\n"
	"	ld.param.u64 %at, [sum];\n"
	"	add.u64 %at, %at, %offset;\n"
	"	st.u32 [%at], %x;\n"
	"	ret;\n"
	"}\n";

int main(void)
{
	static unsigned vectors[3][COUNT];
	for (unsigned i = 0; i < COUNT; i++) {
		vectors[0][i] = 3 * i + 1;
		vectors[1][i] = i * i;
	}

	void *module, *kernel;
	address on_gpu[3];
	use_first_gpu();
	CALL(cuModuleLoadData, (void **, const void *), &module, ptx);
	CALL(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, "add");
	for (int i = 0; i < 3; i++) {
		CALL(cuMemAlloc_v2, (address *, size_t), &on_gpu[i], sizeof vectors[i]);
		CALL(cuMemcpyHtoD_v2, (address, const void *, size_t), on_gpu[i], vectors[i], sizeof vectors[i]);
	}
	void *arguments[] = {&on_gpu[0], &on_gpu[1], &on_gpu[2]};
	CALL(cuLaunchKernel, (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **),
	     kernel, COUNT / BLOCK, 1, 1, BLOCK, 1, 1, 0, NULL, arguments, NULL);
	// This copy waits until the CUDA kernel has finished.
	CALL(cuMemcpyDtoH_v2, (void *, address, size_t), vectors[2], on_gpu[2], sizeof vectors[2]);

	for (unsigned i = 0; i < COUNT; i++) {
		if (vectors[2][i] != vectors[0][i] + vectors[1][i]) {
			printf("sum %u is %u, not %u\n", i, vectors[2][i], vectors[0][i] + vectors[1][i]);
			return 1;
		}
	}
	printf("all %d sums are right\n", COUNT);
	return 0;
}
