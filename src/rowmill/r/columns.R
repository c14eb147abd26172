# Columns as they travel. A packed column is a plain vector, or a list of a kind and that kind's parts.
# to_r.py and from_r.py are the other ends.

# Unpacking ------------------------------------------------------------------------------------------------------------

as_frame <- function(columns, rows) {
  attributes(columns) <- list(names = names(columns), class = "data.frame", row.names = .set_row_names(rows))
  columns
}

# `[[` would drop the class of some vectors.
cells_of <- function(column) if (is.object(column)) lapply(seq_along(column), cell_of, column) else as.list(column)

cell_of <- function(place, column) column[place]

as_records <- function(columns, rows) {
  if (!length(columns)) return(rep(list(columns), rows))
  lapply(.mapply(list, lapply(unname(columns), cells_of), NULL), `names<-`, names(columns))
}

unpack_named <- function(names, parts, per_row) `names<-`(lapply(parts, unpack, per_row), names)

unpack <- function(x, per_row = FALSE) {
  if (!is.list(x)) return(x)
  switch(x[[1L]],
    date = .Date(x[[2L]]),
    datetime = .POSIXct(x[[2L]], x[[3L]]),
    duration = .difftime(x[[2L]], "secs"),
    time = .difftime(x[[2L]], "secs", c("hms", "difftime")),
    factor = structure(x[[2L]], levels = x[[3L]], class = "factor"),
    integer64 = {
      loadNamespace("bit64")
      `class<-`(x[[2L]], "integer64")
    },
    struct = {
      columns <- unpack_named(x[[2L]], x[[3L]], per_row)
      absent <- x[[4L]]
      if (!per_row) return(as_frame(columns, length(absent)))
      records <- as_records(columns, length(absent))
      records[absent] <- list(NULL)
      records
    },
    list = {
      absent <- is.na(x[[3L]])
      cells <- cut_up(unpack(x[[2L]], per_row), replace(x[[3L]], absent, 0L))
      cells[absent] <- list(NULL)
      cells
    },
    matrix = array(unpack(x[[2L]]), x[[3L]]),
    items = lapply(x[[2L]], unpack),
    record = unpack_named(x[[2L]], x[[3L]], FALSE)
  )
}

# One piece of the values for each size.
cut_up <- function(values, sizes) {
  if (is.data.frame(values)) {
    return(.mapply(as_frame, list(as_records(lapply(values, cut_up, sizes), length(sizes)), sizes), NULL))
  }
  places <- seq_along(sizes)
  unname(split(values, structure(rep.int(places, sizes), levels = as.character(places), class = "factor")))
}

# Packing --------------------------------------------------------------------------------------------------------------

refuse <- function(...) stop(..., call. = FALSE)

# Names go first, since R would otherwise spell out the row names that `predict` attaches.
plain <- function(x) `attributes<-`(x, NULL)

text <- function(x) enc2utf8(plain(as.character(x)))

pack <- function(x) {
  if (is.data.frame(x)) return(list("struct", text(names(x)), lapply(plain(x), pack), logical(nrow(x))))
  if (inherits(x, "POSIXlt")) x <- as.POSIXct(x)
  if (length(dim(x)) > 1L && length(x) != nrow(x)) {
    if (!is.matrix(x)) refuse("an array of more than two dimensions cannot be a column")
    return(list("list", pack(plain(t(x))), rep.int(ncol(x), nrow(x))))
  }
  if (is.list(x)) return(pack_cells(plain(x), "list"))
  if (is.factor(x)) return(list("factor", plain(x), text(levels(x))))
  if (inherits(x, "Date")) return(list("date", as.double(plain(x))))
  if (inherits(x, "POSIXct")) return(list("datetime", as.double(plain(x)), text(c(attr(x, "tzone"), "")[1L])))
  if (inherits(x, "difftime")) {
    return(list(if (inherits(x, "hms")) "time" else "duration", as.double(x, units = "secs")))
  }
  if (inherits(x, "integer64")) return(list("integer64", plain(x)))
  switch(typeof(x),
    character = enc2utf8(plain(x)),
    double = , integer = , logical = plain(x),
    "NULL" = logical(),
    refuse("a value of type ", typeof(x), " cannot be a column")
  )
}

is_blank <- function(x) is.null(x) || (is.logical(x) && all(is.na(x)))

is_record <- function(x) is.list(x) && !is.null(names(x)) && !inherits(x, c("data.frame", "POSIXlt"))

# Packs one R value for each row. R has no scalars, so the kind "cells" leaves open whether vectors are lists.
pack_cells <- function(cells, kind) {
  sizes <- lengths(cells)
  absent <- sizes == 0L
  absent[absent] <- vapply(cells[absent], is.null, NA)
  if (any(vapply(cells, is.object, NA))) {
    if (any(vapply(cells, inherits, NA, "AsIs"))) kind <- "list"
    cells <- lapply(cells, normalise)
    if (any(vapply(cells, is.data.frame, NA))) return(pack_frames(cells))
    sizes <- lengths(cells)
  }
  if (any(vapply(cells, is.list, NA))) {
    records <- vapply(cells, is_record, NA)
    if (any(records)) {
      absent <- vapply(cells, is_blank, NA)
      if (!all(records | absent | sizes == 0L)) refuse("some values are named lists and others are not")
      cells[absent] <- list(NULL)
      fields <- by_field(cells)
      return(list("struct", text(names(fields)), lapply(plain(fields), pack_cells, "cells"), absent))
    }
    items <- unlist(lapply(cells, as.list), recursive = FALSE, use.names = FALSE)
    return(list("list", pack_cells(as.list(items), "cells"), replace(sizes, absent, NA)))
  }
  values <- join(cells[!absent])
  list(if (is.raw(values)) "binary" else kind, if (is.raw(values)) values else pack(values), replace(sizes, absent, NA))
}

normalise <- function(x) {
  if (inherits(x, "AsIs")) oldClass(x) <- setdiff(oldClass(x), "AsIs")
  if (inherits(x, "POSIXlt")) return(as.POSIXct(x))
  if (inherits(x, "difftime") && units(x) != "secs") units(x) <- "secs"
  x
}

pack_frames <- function(cells) {
  frames <- vapply(cells, is.data.frame, NA)
  if (!all(frames | vapply(cells, is_blank, NA))) refuse("some values are data frames and others are not")
  sizes <- rep(NA_integer_, length(cells))
  sizes[frames] <- vapply(cells[frames], nrow, 0L)
  list("list", pack(join(cells[frames])), sizes)
}

# The parts end to end. Unlike `unlist`, it keeps their class and turns no number into text.
join <- function(parts) {
  classes <- unique(lapply(parts, class))
  if (length(classes) > 1L) {
    blank <- vapply(parts, is_blank, NA)
    classes <- unique(lapply(parts[!blank], class))
    if (length(classes) > 1L && !all(unlist(classes) %in% c("logical", "integer", "numeric", "matrix", "array"))) {
      refuse("values of the classes ", classes[[1L]][1L], " and ", classes[[2L]][1L], " cannot share a column")
    }
    if (!all(blank)) parts[blank] <- lapply(lengths(parts[blank]), missing_like, parts[!blank][[1L]])
  }
  first <- if (length(parts)) parts[[1L]]
  if (is.data.frame(first)) {
    if (length(unique(lapply(parts, names))) > 1L) refuse("the data frames differ in their columns")
    return(as_frame(lapply(by_field(lapply(parts, unclass)), join), sum(vapply(parts, nrow, 0L))))
  }
  if (is.factor(first)) return(factor(unlist(lapply(parts, as.character), use.names = FALSE)))
  values <- unlist(parts, recursive = FALSE, use.names = FALSE)
  if (is.object(first)) for (name in c("tzone", "units", "class")) attr(values, name) <- attr(first, name, exact = TRUE)
  values
}

missing_like <- function(size, example) example[rep(NA_integer_, size)]

# Turns named lists into one list of values for each name. A record that lacks a name has the value in `defaults`.
by_field <- function(records, defaults = NULL) {
  keys <- unlist(lapply(records, names), use.names = FALSE)
  if (anyNA(keys) || !all(nzchar(keys))) refuse("a list has names for only some of its values")
  values <- unlist(records, recursive = FALSE, use.names = FALSE)
  owners <- rep.int(seq_along(records), lengths(records))
  lapply(split(seq_along(keys), factor(keys, unique(keys))), gather, keys, values, owners, length(records), defaults)
}

gather <- function(places, keys, values, owners, rows, defaults) {
  key <- keys[[places[[1L]]]]
  if (anyDuplicated(owners[places])) refuse("a list has the name '", key, "' twice")
  cells <- if (length(places) < rows && key %in% names(defaults)) cells_of(defaults[[key]]) else vector("list", rows)
  cells[owners[places]] <- values[places]
  cells
}
