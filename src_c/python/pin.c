/* The base of shmcache.Pin. */
#include "python/objects.h"

#include "copy/copy.h"

/* A smaller copy takes microseconds, and getting the GIL back can take milliseconds. */
enum { RELEASE_GIL_FROM = 64 << 10 };

typedef struct {
    PyObject ob_base;
    attachment owner; /* its client is dropped by the release */
    shmc_hold *hold;  /* either `own_hold`, or memory that `storage` keeps */
    shmc_hold own_hold;
    PyObject *storage;
    PyObject *data;
    bool handed_over;
} Pin;

static Pin *allocate(PyTypeObject *type, const attachment *owner) {
    Pin *self = (Pin *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->owner = attachment_copy(owner);
        self->hold = &self->own_hold;
    }
    return self;
}

PyObject *pin_take(const attachment *owner, const char *key, size_t length, uint32_t timeout_ms,
                   int *status) {
    /* An allocation may run finalizers, and one of them may close the client. */
    attachment kept = attachment_copy(owner);
    Pin *self = allocate((PyTypeObject *)python.pin_type, &kept);
    *status = self ? shmc_pin(kept.client, key, length, timeout_ms, self->hold) : SHMC_OK;
    attachment_drop(&kept);
    if (*status != SHMC_OK)
        Py_CLEAR(self);
    return (PyObject *)self;
}

void pin_hand_over(PyObject *pin) { ((Pin *)pin)->handed_over = true; }

static PyObject *adopt(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(options)) {
    adopted_hold given;
    if (!adopted_hold_parse(arguments, &given))
        return NULL;
    Pin *self = allocate(type, &given.owner);
    if (self) {
        self->hold = given.hold;
        self->storage = Py_NewRef(given.storage);
    }
    return (PyObject *)self;
}

static void dealloc(Pin *self) {
    /* A pin that never reached the user is dropped only by an exception. */
    if (self->owner.client && !self->handed_over)
        shmc_release(self->owner.client, self->hold);
    attachment_drop(&self->owner);
    Py_XDECREF(self->storage);
    Py_XDECREF(self->data);
    object_free((PyObject *)self);
}

static PyObject *enter(PyObject *self, PyObject *Py_UNUSED(ignored)) { return Py_NewRef(self); }

static PyObject *leave(Pin *self, PyObject *const *Py_UNUSED(error), Py_ssize_t Py_UNUSED(count)) {
    int status = self->owner.client ? shmc_release(self->owner.client, self->hold) : SHMC_OK;
    /* A closed Cache gives up its slot when its last pin has let go of it. */
    attachment_drop_client(&self->owner);
    return status == SHMC_OK ? none() : raise_status(status);
}

static PyObject *renew(Pin *self, PyObject *Py_UNUSED(ignored)) {
    shmc_client *client = self->owner.client;
    return PyLong_FromLong(client ? shmc_renew(client, self->hold) : SHMC_CLOSED);
}

static PyObject *get_data(Pin *self, void *Py_UNUSED(closure)) {
    if (self->data)
        return Py_NewRef(self->data);
    Py_ssize_t start = (Py_ssize_t)self->hold->offset, nbytes = (Py_ssize_t)self->hold->nbytes;
    PyObject *data = PySequence_GetSlice(self->owner.memory, start, start + nbytes);
    if (data && !self->data) /* another thread may have come first during the allocation */
        self->data = Py_NewRef(data);
    return data;
}

static PyObject *copy(Pin *self, PyObject *Py_UNUSED(ignored)) {
    uint8_t *chunk = (uint8_t *)self->owner.base + self->hold->offset;
    Py_ssize_t nbytes = (Py_ssize_t)self->hold->nbytes;
    if (nbytes < RELEASE_GIL_FROM)
        return PyBytes_FromStringAndSize((const char *)chunk, nbytes);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, nbytes);
    if (bytes) {
        shmc_value out = {.data = PyBytes_AsString(bytes), .nbytes = (size_t)nbytes};
        PyThreadState *thread = PyEval_SaveThread();
        copy_batch(&chunk, &out, 1, OUT_OF_POOL);
        PyEval_RestoreThread(thread);
    }
    return bytes;
}

static PyObject *get_address(Pin *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(self->owner.base + self->hold->offset);
}

static PyObject *get_hold_address(Pin *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(self->hold);
}

static PyObject *get_label(Pin *self, void *Py_UNUSED(closure)) {
    return PyBytes_FromStringAndSize(self->hold->label, SHMC_LABEL);
}

static PyMethodDef methods[] = {
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", METHOD(leave), METH_FASTCALL, NULL},
    {"_copy", METHOD(copy), METH_NOARGS, NULL},
    {"_renew", METHOD(renew), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef attributes[] = {
    {"data", (getter)get_data, NULL, "The chunk's bytes, as a read-only memoryview.", NULL},
    {"_address", (getter)get_address, NULL, NULL, NULL},
    {"_hold_address", (getter)get_hold_address, NULL, NULL, NULL},
    {"_label", (getter)get_label, NULL, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, adopt},
    {Py_tp_dealloc, dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {0},
};

PyType_Spec pin_spec = {"shmcache._pool.extension.PinBase", sizeof(Pin), 0, Py_TPFLAGS_BASETYPE,
                        slots};
