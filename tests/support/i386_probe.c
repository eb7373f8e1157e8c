/* A 32-bit program with no C library. It prints the result of each call, as a line. */

static int call(int number, long a, long b, long c)
{
    int result;
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(a), "c"(b), "d"(c) : "memory");
    return result;
}

static void say(const char *name, int value)
{
    char text[16], *start = text + sizeof text;
    unsigned rest = value < 0 ? -value : value, length = 0;
    *--start = '\n';
    do
        *--start = '0' + rest % 10;
    while (rest /= 10);
    if (value < 0)
        *--start = '-';
    *--start = ' ';
    while (name[length])
        length++;
    call(4, 1, (long)name, length);
    call(4, 1, (long)start, text + sizeof text - start);
}

static int socketcall(int which, long a, long b, long c, long d)
{
    long arguments[] = {a, b, c, d};
    return call(102, which, (long)arguments, 0);
}

void _start(void)
{
    static unsigned mask[256], info[16];
    static int pair[2];
    static char byte = 42, received;

    int tcp = socketcall(1, 2, 1, 0, 0);
    say("listen", socketcall(4, tcp, 1, 0, 0));
    say("sctp", socketcall(1, 2, 1, 132, 0));
    say("alg", socketcall(1, 38, 5, 0, 0));
    say("direct-alg", call(359, 38, 5, 0));
    say("raw", socketcall(1, 2, 3, 1, 0));
    say("ping", socketcall(1, 2, 2, 1, 0) > 0);
    socketcall(8, 1, 1, 0, (long)pair);
    socketcall(9, pair[0], (long)&byte, 1, 0);
    call(3, pair[1], (long)&received, 1);
    say("pair", received);

    say("mount", call(21, 0, (long)"/missing", 0));
    say("unshare", call(310, 0x10000000, 0, 0));
    say("clone3", call(435, 0, 0, 0));
    say("swap-extents", call(54, -1, 0xC028660F, 0));

    call(242, 0, sizeof mask, (long)mask);
    say("cpus", mask[0]);
    call(116, (long)info, 0, 0);
    say("memory-mb", info[4] / (1024 * 1024 / info[13]));
    call(1, 7, 0, 0);
}
