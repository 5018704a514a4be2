/* The base of shmcache.Reservation.
 *
 * Rule 3 applies within a process too: reserved bytes go back to the pool only when nothing can
 * write to them any more. So they belong to an object of their own, ReservedBytes, which the
 * reservation and every view refer to, and which gives them back when it is destroyed. */
#include "python/buffer.h"

typedef struct {
    PyObject ob_base;
    attachment owner;
    shmc_hold *hold;
    PyObject *storage; /* of `hold` */
    PyObject *watch;   /* see watch_view() */
} ReservedBytes;

typedef struct {
    PyObject ob_base;
    ReservedBytes *bytes;
    PyObject *data;
    bool ended, committed;
    bool address_given; /* to a device, which may write through it and holds no view */
} Reservation;

PyTypeObject *reserved_bytes_type;

static char *address_of(const ReservedBytes *bytes) {
    return bytes->owner.base + bytes->hold->offset;
}

static int bytes_get_buffer(ReservedBytes *self, buffer *view, int flags) {
    *view = (buffer){.buf = address_of(self), .obj = Py_NewRef((PyObject *)self)};
    view->len = (Py_ssize_t)self->hold->nbytes;
    view->itemsize = view->ndim = 1;
    view->format = flags & BUFFER_FORMAT ? "B" : NULL;
    view->shape = flags & BUFFER_SHAPE ? &view->len : NULL;
    view->strides = flags & BUFFER_STRIDES ? &view->itemsize : NULL;
    return 0;
}

static void bytes_dealloc(ReservedBytes *self) {
    if (self->hold->entry) {
        PyThreadState *thread = PyEval_SaveThread(); /* an abort may wait for the writer lock */
        shmc_abort(self->owner.client, self->hold);
        PyEval_RestoreThread(thread);
    }
    attachment_drop(&self->owner);
    Py_DECREF(self->storage);
    object_free((PyObject *)self);
}

static PyObject *stop_watching(ReservedBytes *self, PyObject *Py_UNUSED(reference)) {
    Py_CLEAR(self->watch);
    return none();
}

/* torch.frombuffer keeps a reference to the memoryview but does not keep its buffer, so the tensor
 * can still write after the view was released. The callback of a weak reference to the view
 * therefore refers to the bytes, for as long as that object lives. */
static bool watch_view(ReservedBytes *self, PyObject *view) {
    static PyMethodDef definition = {"stop_watching", METHOD(stop_watching), METH_O, NULL};
    PyObject *callback = PyCFunction_NewEx(&definition, (PyObject *)self, NULL);
    self->watch = callback ? PyWeakref_NewRef(view, callback) : NULL;
    Py_XDECREF(callback);
    return self->watch;
}

static PyType_Slot bytes_slots[] = {
    {Py_tp_dealloc, bytes_dealloc},
    {SLOT_GET_BUFFER, bytes_get_buffer},
    {0},
};

PyType_Spec reserved_bytes_spec = {"shmcache._pool.extension.ReservedBytes", sizeof(ReservedBytes),
                                   0, Py_TPFLAGS_DISALLOW_INSTANTIATION, bytes_slots};

static PyObject *adopt(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(options)) {
    adopted_hold given;
    if (!adopted_hold_parse(arguments, &given))
        return NULL;
    ReservedBytes *bytes = (ReservedBytes *)PyType_GenericAlloc(reserved_bytes_type, 0);
    if (!bytes)
        return NULL;
    bytes->owner = attachment_copy(&given.owner);
    bytes->hold = given.hold;
    bytes->storage = Py_NewRef(given.storage);
    Reservation *self = (Reservation *)PyType_GenericAlloc(type, 0);
    if (self)
        self->bytes = bytes;
    else
        Py_DECREF(bytes);
    return (PyObject *)self;
}

static void drop_bytes(Reservation *self) {
    Py_CLEAR(self->data);
    Py_CLEAR(self->bytes);
}

static void dealloc(Reservation *self) {
    drop_bytes(self);
    object_free((PyObject *)self);
}

/* Frees the key, unless the chunk was committed. */
static void end(Reservation *self) {
    if (!self->ended && !self->committed)
        shmc_abandon(self->bytes->owner.client, self->bytes->hold);
    self->ended = true;
}

/* The Cache is closing. Another thread may still be writing, so its view stays valid. */
static PyObject *orphan(Reservation *self, PyObject *Py_UNUSED(ignored)) {
    end(self);
    if (!self->address_given)
        drop_bytes(self);
    return none();
}

static PyObject *finish(Reservation *self, bool commit) {
    if (commit && !self->ended) {
        int status = shmc_commit(self->bytes->owner.client, self->bytes->hold);
        if (status == SHMC_FORKED)
            return raise_status(status);
        self->committed = status == SHMC_OK;
    }
    end(self);
    PyObject *data = Py_XNewRef(self->data);
    drop_bytes(self);
    if (data) {
        /* This turns a late write into an error. It fails while an array uses the view. */
        Py_XDECREF(PyObject_CallMethodObjArgs(data, python.release_name, NULL));
        PyErr_Clear();
        Py_DECREF(data);
    }
    return PyBool_FromLong(self->committed);
}

static PyObject *finish_method(Reservation *self, PyObject *commit) {
    return finish(self, commit == Py_True);
}

static PyObject *enter(PyObject *self, PyObject *Py_UNUSED(ignored)) { return Py_NewRef(self); }

static PyObject *leave(Reservation *self, PyObject *const *error, Py_ssize_t count) {
    PyObject *committed = finish(self, count && error[0] == Py_None);
    Py_XDECREF(committed);
    return committed ? none() : NULL;
}

/* Returns None once the reservation has ended. */
static PyObject *view(Reservation *self, PyObject *Py_UNUSED(ignored)) {
    if (!self->ended && !self->data) {
        /* A collection could run a finalizer or another thread, which may use this reservation. */
        int was_collecting = PyGC_Disable();
        self->data = PyMemoryView_FromObject((PyObject *)self->bytes);
        if (self->data && !watch_view(self->bytes, self->data))
            Py_CLEAR(self->data);
        if (was_collecting)
            PyGC_Enable();
    }
    return Py_XNewRef(self->ended ? Py_None : self->data);
}

static PyObject *give_address(Reservation *self, PyObject *Py_UNUSED(ignored)) {
    if (self->ended)
        return none();
    self->address_given = true;
    return PyLong_FromVoidPtr(address_of(self->bytes));
}

static PyMethodDef methods[] = {
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", METHOD(leave), METH_FASTCALL, NULL},
    {"_finish", METHOD(finish_method), METH_O, NULL},
    {"_orphan", METHOD(orphan), METH_NOARGS, NULL},
    {"_view", METHOD(view), METH_NOARGS, NULL},
    {"_give_address", METHOD(give_address), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, adopt},
    {Py_tp_dealloc, dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec reservation_spec = {"shmcache._pool.extension.ReservationBase", sizeof(Reservation), 0,
                                Py_TPFLAGS_BASETYPE, slots};
