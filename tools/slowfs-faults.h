/*
 * Faults for slowfs, as mount options:
 *
 *   fail=OPS      answer these requests with an error. OPS is "all", or names joined by "+":
 *                 lookup getattr readlink statfs open opendir readdir read, and when `writable`
 *                 create write fsync setattr mkdir rename unlink rmdir symlink link
 *   error=NAME    EIO (the default), ESTALE, EINTR, EACCES, ENOENT, ECANCELED, ENOSPC or EDQUOT
 *   every=N       fail only each Nth of them
 *   times=N       stop failing after N
 *   hang=OPS      do not answer these requests. A signal to the caller ends the wait with EINTR,
 *   unkillable    unless this is given too
 *   match=TEXT    fail and hang only where the path holds TEXT, or either path of a rename
 *   nodtype       list every entry as DT_UNKNOWN
 *   nodirect      refuse O_DIRECT with EINVAL
 *   unlistable    refuse to list the root, as gcsfuse's /gcs does
 *
 * With control=FILE (an absolute path outside the mount), they are read from FILE at each request
 * instead, so they can be switched while mounted. A missing or empty FILE means none:
 *
 *   echo hang=read > FILE;  echo fail=open,error=ESTALE,times=3 > FILE;  : > FILE
 */

struct faults {
    char *fail, *error, *hang, *match;
    unsigned every, times;
    int unkillable, nodtype, nodirect, unlistable;
};

#define FAULT(text, field) {text, offsetof(struct faults, field), 1}
static const struct fuse_opt fault_spec[] = {
    FAULT("fail=%s", fail),          FAULT("error=%s", error),
    FAULT("every=%u", every),        FAULT("times=%u", times),
    FAULT("hang=%s", hang),          FAULT("match=%s", match),
    FAULT("unkillable", unkillable), FAULT("nodtype", nodtype),
    FAULT("nodirect", nodirect),     FAULT("unlistable", unlistable),
    FUSE_OPT_END,
};

/* Replaced ones are never freed, as another thread may still be reading them. */
static struct faults mounted_faults, *_Atomic faults = &mounted_faults;
static atomic_ulong failable_requests;
static pthread_mutex_t faults_lock = PTHREAD_MUTEX_INITIALIZER;

static void reload_faults(const char *control)
{
    static char last[512];
    char text[sizeof last] = "";
    pthread_mutex_lock(&faults_lock);
    FILE *file = fopen(control, "r");
    if (file) {
        if (fscanf(file, "%511s", text) != 1)
            text[0] = '\0';
        fclose(file);
    }
    if (strcmp(text, last)) {
        strcpy(last, text);
        struct faults *next = calloc(1, sizeof *next);
        struct fuse_args args = FUSE_ARGS_INIT(text[0] ? 3 : 1, ((char *[]){"", "-o", text, NULL}));
        if (!next || fuse_opt_parse(&args, next, fault_spec, NULL) || args.argc > 1)
            fprintf(stderr, "slowfs: cannot understand all of \"%s\"\n", text);
        if (next)
            faults = next;
        failable_requests = 0;
    }
    pthread_mutex_unlock(&faults_lock);
}

static int selects(const struct faults *f, const char *ops, const char *op, const char *path)
{
    if (!ops || (f->match && !strstr(path, f->match)))
        return 0;
    char list[512], wanted[32];
    snprintf(list, sizeof list, "+%s+", ops);
    snprintf(wanted, sizeof wanted, "+%s+", op);
    return strstr(list, wanted) || strstr(list, "+all+");
}

static int error_number(const char *name)
{
    static const struct { const char *name; int number; } known[] = {
        {"ESTALE", ESTALE}, {"EINTR", EINTR}, {"EACCES", EACCES}, {"ENOENT", ENOENT},
        {"ECANCELED", ECANCELED}, {"ENOSPC", ENOSPC}, {"EDQUOT", EDQUOT},
    };
    for (size_t i = 0; name && i < sizeof known / sizeof *known; i++)
        if (!strcmp(name, known[i].name))
            return known[i].number;
    return EIO;
}

enum { HANG = -1 };

/* Returns 0 to serve a request, HANG, or the error to answer it with. */
static int fault_for(const char *op, const char *path)
{
    const struct faults *f = faults;
    if (selects(f, f->hang, op, path))
        return HANG;
    if (!selects(f, f->fail, op, path))
        return 0;
    unsigned long nth = ++failable_requests, every = f->every ? f->every : 1;
    return nth % every || (f->times && nth / every > f->times) ? 0 : error_number(f->error);
}

/* The requests whose callers got a signal, most recent last. */
#define INTERRUPTS 1024
static _Atomic uint64_t interrupted[INTERRUPTS];
static atomic_ulong interrupt_count;

static void note_interrupt(uint64_t request)
{
    interrupted[interrupt_count++ % INTERRUPTS] = request;
}

static int gave_up(uint64_t request)
{
    for (int i = 0; i < INTERRUPTS && !faults->unkillable; i++)
        if (interrupted[i] == request)
            return 1;
    return 0;
}
