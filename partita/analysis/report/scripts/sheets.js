// For printing, the graph is cut into sheets that fit a page. They overlap by one box, so each box is whole on some sheet.

function startSheets() {
  // A sheet's size in the graph's units, and the scale that fits it on a page. Larger sheets take fewer pages, in smaller text.
  const WIDTH = 1300, HEIGHT = 1700, SCALE = 0.52;
  const picture = byId("picture");
  if (!picture?.querySelector(".box")) return;

  function sheets() {
    const all = picture.viewBox.baseVal, box = picture.querySelector(".box rect").getBBox();
    const parts = [...picture.querySelectorAll(".arrow, .bytes, .box")].map((element) => {
      const moved = element.transform.baseVal[0]?.matrix;
      return [element, moved ? { x: moved.e, y: moved.f, width: box.width, height: box.height } : element.getBBox()];
    });
    const made = [];
    for (let y = 0; y + box.height < all.height; y += all.height - y <= HEIGHT ? HEIGHT : HEIGHT - box.height) {
      for (let x = 0; x + box.width < all.width; x += all.width - x <= WIDTH ? WIDTH : WIDTH - box.width) {
        const [width, height] = [Math.min(WIDTH, all.width - x), Math.min(HEIGHT, all.height - y)];
        const inside = parts.filter(([, at]) => at.x < x + width && at.x + at.width >= x && at.y < y + height && at.y + at.height >= y);
        const copies = inside.map(([element]) => element.cloneNode(true));
        for (const copy of copies) copy.removeAttribute("id");
        if (copies.length) made.push(svg("svg", { viewBox: [x, y, width, height].join(" "), width: width * SCALE }, ...copies));
      }
    }
    return made;
  }

  addEventListener("beforeprint", () => byId("sheets").replaceChildren(...sheets()));
  addEventListener("afterprint", () => byId("sheets").replaceChildren());
}
