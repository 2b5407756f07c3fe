// Preloaded into a program, this library appends "symbol code" to the file that
// NVML_TRACE_FILE names whenever an NVML function returns. A line TRACE(symbol)
// for each function is appended to this source before it is compiled.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int trace = -1;

// The file is opened early, in case the program restricts its own access later.
__attribute__((constructor)) static void open_trace(void)
{
	const char *path = getenv("NVML_TRACE_FILE");
	if (path)
		trace = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
}

// find returns the real NVML function. If the driver lacks the function, find exits, as the
// program would without this library.
static void *find(const char *symbol)
{
	void *function = dlsym(RTLD_NEXT, symbol);
	if (!function) {
		dprintf(STDERR_FILENO, "undefined symbol: %s\n", symbol);
		_exit(127);
	}
	return function;
}

// NVML's parameters are integers and pointers, and the 64-bit calling conventions
// let a function ignore extra ones. So one signature can forward every call.
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j

#define TRACE(symbol)                                                                        \
	int symbol(PARAMETERS)                                                               \
	{                                                                                    \
		int code = ((int (*)(PARAMETERS))find(#symbol))(a, b, c, d, e, f, g, h, i, j); \
		dprintf(trace, #symbol " %d\n", code);                                       \
		return code;                                                                 \
	}

