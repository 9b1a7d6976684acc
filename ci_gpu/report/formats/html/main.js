// The theme follows the system's until the button is used. Having one also reveals the scripted parts.

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  byId("theme").textContent = dark ? "Light" : "Dark";
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(systemIsDark.matches);
const scene = await readScene();
Object.assign(scene, { view: new View(scene.duration), palette: readPalette() });
const address = new Address(scene, showChoice);
const table = byId("tests") && new TestTable(scene, address);
const timelines = byId("timelines") && new Timelines(scene, address, () => table?.update());

function showChoice(goesThere) {
  table?.update();
  timelines?.showChoice(goesThere);
}

function changeTheme(dark) {
  setTheme(dark);
  scene.palette = readPalette();
  timelines?.update();
}

systemIsDark.onchange = () => changeTheme(systemIsDark.matches);
byId("theme").onclick = () => changeTheme(document.documentElement.dataset.theme !== "dark");
showChoice(address.read());
if (address.isAboutTable) byId("tests")?.scrollIntoView();
