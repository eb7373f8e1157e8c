/* Parses /etc/passwd and /etc/group, which the sandbox controls, and switches to a user's ids. */
#include "identity.h"

#include <fcntl.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "common/kernel.h"
#include "common/scope.h"

#define MAX_ID 2147483647 /* as in isolation/id_ranges.py */
#define MAX_NAME 256
#define MAX_TABLE_SIZE (16 << 20)

static char default_user[2 * MAX_NAME];
static struct identity default_identity;

struct search {
    struct identity *identity;
    char user[2 * MAX_NAME];
    const char *group; /* NULL for the user's own groups */
    bool user_found, group_found;
};

typedef void row_function(struct search *search, char **columns);

static bool parse_id(const char *text, unsigned *id)
{
    uint64_t value = 0;
    for (const char *digit = text; *digit; digit++)
        if (*digit < '0' || *digit > '9' ||
            (value = value * 10 + (unsigned)(*digit - '0')) > MAX_ID)
            return false;
    if (*text)
        *id = (unsigned)value;
    return *text;
}

static void split_row(char *line, struct search *search, row_function *visit)
{
    static char missing[] = "";
    char *columns[7];
    for (size_t i = 0; i < COUNT(columns); i++)
        columns[i] = line ? strsep(&line, ":") : missing;
    visit(search, columns);
}

/*
 * Call `visit` with the columns of each line of a file. The sandbox can put anything at these
 * paths, and what is not a regular file counts as empty.
 */
static void each_row(const char *path, struct search *search, row_function *visit)
{
    int flags = O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    scoped_fd fd = open_resolving(AT_FDCWD, path, flags, 0, RESOLVE_NO_MAGICLINKS);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) < 0 || !S_ISREG(file.st_mode) || file.st_size > MAX_TABLE_SIZE)
        return;

    char buffer[8192];
    size_t held = 0;
    bool overlong = false;
    for (off_t left = file.st_size; left > 0;) {
        ssize_t size = read(fd, buffer + held, sizeof buffer - 1 - held);
        if (size <= 0)
            break;
        left -= size;
        char *line = buffer, *end = buffer + held + size;
        for (char *newline; (newline = memchr(line, '\n', (size_t)(end - line)));
             line = newline + 1) {
            *newline = '\0';
            if (!overlong)
                split_row(line, search, visit);
            overlong = false;
        }
        held = (size_t)(end - line);
        memmove(buffer, line, held);
        if (held == sizeof buffer - 1) {
            overlong = true;
            held = 0;
        }
    }
    buffer[held] = '\0';
    if (held && !overlong)
        split_row(buffer, search, visit);
}

static void visit_user(struct search *search, char **columns)
{
    struct identity *identity = search->identity;
    unsigned uid, gid, wanted;
    if (search->user_found || !parse_id(columns[2], &uid) || !parse_id(columns[3], &gid))
        return;
    if (parse_id(search->user, &wanted) ? wanted != uid : strcmp(search->user, columns[0]) != 0)
        return;
    search->user_found = true;
    identity->uid = uid;
    identity->gid = gid;
    if (*columns[5] && strlen(columns[5]) < sizeof identity->home)
        strcpy(identity->home, columns[5]);
    if (strlen(columns[0]) < MAX_NAME)
        strcpy(search->user, columns[0]);
}

static void visit_group(struct search *search, char **columns)
{
    struct identity *identity = search->identity;
    unsigned gid;
    if (!parse_id(columns[2], &gid))
        return;
    if (search->group) {
        if (!search->group_found && !strcmp(search->group, columns[0])) {
            search->group_found = true;
            identity->gid = gid;
        }
        return;
    }
    for (char *members = columns[3]; members;)
        if (!strcmp(strsep(&members, ","), search->user) && gid != identity->gid &&
            identity->group_count < MAX_GROUPS)
            identity->groups[identity->group_count++] = gid;
}

static int look_up(struct identity *identity, const char *user)
{
    struct search search = {.identity = identity};
    const char *colon = strchr(user, ':');
    size_t length = colon ? (size_t)(colon - user) : strlen(user);
    if (length >= MAX_NAME)
        return -ENOENT;
    memcpy(search.user, length ? user : "0", length ? length : 1);
    search.group = colon && colon[1] ? colon + 1 : NULL;

    identity->uid = identity->gid = 0;
    identity->group_count = 1;
    strcpy(identity->home, "/");
    each_row("/etc/passwd", &search, visit_user);
    if (!search.user_found) {
        if (strcmp(search.user, "root") && !parse_id(search.user, &identity->uid))
            return -ENOENT;
        if (identity->uid == 0)
            strcpy(identity->home, "/root");
    }
    search.group_found = search.group && parse_id(search.group, &identity->gid);
    if (!search.group_found)
        each_row("/etc/group", &search, visit_group);
    if (search.group && !search.group_found) {
        if (strcmp(search.group, "root"))
            return -ENOENT;
        identity->gid = 0;
    }
    identity->groups[0] = identity->gid;
    return 0;
}

int identity_set_default(const char *user)
{
    if (strlen(user) >= sizeof default_user)
        return -ENOENT;
    strcpy(default_user, user);
    return look_up(&default_identity, user);
}

int identity_find(struct identity *identity, const char *user)
{
    if (*user && strcmp(user, default_user))
        return look_up(identity, user);
    if (look_up(identity, default_user) < 0)
        *identity = default_identity;
    return 0;
}

/*
 * The next two make raw system calls, since the C library's wrappers would change the ids of every
 * thread.
 */

int identity_assume(const struct identity *identity)
{
    TRY(syscall(SYS_setgroups, identity->group_count, identity->groups));
    TRY(syscall(SYS_setresgid, identity->gid, identity->gid, identity->gid));
    TRY(syscall(SYS_setresuid, identity->uid, identity->uid, identity->uid));
    TRY(prctl(PR_SET_DUMPABLE, 0)); /* until exec, this is still a copy of aether */
    if (identity->uid != 0)
        TRY(set_capabilities(0, 0, 0));
    return 0;
}

int identity_assume_for_files(const struct identity *identity)
{
    TRY(syscall(SYS_setgroups, identity->group_count, identity->groups));
    setfsgid(identity->gid);
    setfsuid(identity->uid);
    if ((uid_t)setfsuid((uid_t)-1) != identity->uid || (gid_t)setfsgid((gid_t)-1) != identity->gid)
        return -EPERM;
    uint64_t of_root = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER | 1 << CAP_FSETID;
    TRY(set_capabilities(identity->uid == 0 ? of_root : 0, permitted_capabilities(), 0));
    return 0;
}
